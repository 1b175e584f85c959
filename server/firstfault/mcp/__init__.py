"""The MCP server, over stdio. It needs the `mcp` extra."""
