"""Skills and memories: their files, their index, how lessons join them, and their records."""
