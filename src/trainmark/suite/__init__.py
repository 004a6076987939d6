"""From the user's settings to a finished sweep."""
