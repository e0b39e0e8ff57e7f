"""What the tabs share: controls, fields, markup, chart styles and the browser's scripts."""
