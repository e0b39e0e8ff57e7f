"""What the tabs share: the base of their states, controls, charts and browser scripts."""
