"""What a caller can ask for, checked and authorised. Nothing here knows the transport."""
