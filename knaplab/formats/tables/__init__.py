"""The one table reader: rows, headings, units and numbers as people write them."""
