"""What an assistant may call, through MCP or the editor's chat."""
