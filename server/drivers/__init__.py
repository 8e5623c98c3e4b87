"""Drivers: MCP clients that take a run from its start to an export."""
