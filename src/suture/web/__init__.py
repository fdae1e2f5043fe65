"""The workbench. Its pages only show and ask; the layers below do the work."""
