"""Raw tables, with text, gaps and dates, as scaled numbers and category codes."""
