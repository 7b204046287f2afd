"""Step times and peak memory, each contender in a process of its own."""
