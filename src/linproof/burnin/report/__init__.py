"""One verdict over any number of campaigns, and the limits that they teach."""
