"""Features that plug into the service. A plain store or load needs none of them."""
