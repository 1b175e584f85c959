"""eps-underflow and its fixes."""
