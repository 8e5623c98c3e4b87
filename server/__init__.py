"""The MCP adapter, the command line, the drivers and reports. No rule of a run lives here."""

__version__ = "0.1.0"
