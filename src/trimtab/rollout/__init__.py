"""From rows to scored episodes."""
