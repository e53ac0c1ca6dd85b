"""Speed and memory of gradsmith beside other tools: run `compare` or `scaling` with `-m`."""
