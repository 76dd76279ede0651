"""How requests and bytes travel."""
