"""This package connects cells to MCP servers, web search, services and Claude Code's files."""
