"""Features that plug into the scheduler's side. A plain store or load needs none of them."""
