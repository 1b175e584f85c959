"""What the rules share that find values which 16 bits round too coarsely."""
