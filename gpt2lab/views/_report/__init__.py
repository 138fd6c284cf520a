"""The report: `_sections` says what is in it, and `_writer` writes that as HTML, PDF or Markdown."""
