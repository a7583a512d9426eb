"""What a slide shows of itself in a notebook."""
