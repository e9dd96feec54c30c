"""The decoding scorecard: speculation, structured output, tool calls and samplers."""
