"""The site's policy file, the default floors, and the requirements that follow from them."""
