"""From a row of any layout to spans of text, each trained or masked, and the templates that prompt the same way."""
