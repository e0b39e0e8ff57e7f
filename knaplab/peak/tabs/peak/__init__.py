"""The Peak tab: a compiled step under a limit on its peak."""
