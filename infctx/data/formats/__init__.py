"""Recognize the layout of each row, and write the row as spans of text that are trained or masked."""
