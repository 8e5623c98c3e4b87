"""The MCP adapter, the command line, the drivers and reports. No rule of a run lives here."""
