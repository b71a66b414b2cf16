"""Raw tables, with text, dates and missing values, as scaled numbers and category codes."""
