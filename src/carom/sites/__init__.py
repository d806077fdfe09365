"""Places inside a network where a part can read or change what passes: finding them, naming them and tapping them."""
