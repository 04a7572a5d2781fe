"""The library holds skills, memories, prompt notes and roles, and recalls them for a turn."""
