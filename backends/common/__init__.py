"""What the back ends share: schedules, sizes, and the top level of a generated module."""
