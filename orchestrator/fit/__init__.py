"""Judge whether targets fit a box, and advise what to change if they do not."""
