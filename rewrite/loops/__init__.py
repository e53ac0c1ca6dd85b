"""Graph passes that make branches and loops cheap, once no more derivatives will be taken."""
