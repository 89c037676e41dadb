"""What makes a start quick, and tells the user how far it is."""
