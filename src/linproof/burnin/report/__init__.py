"""One verdict over any number of campaigns, as text, JSON or HTML, and the limits that are learned from them."""
