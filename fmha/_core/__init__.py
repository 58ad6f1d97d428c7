"""What the API, the dispatcher and the backends share. Imports none of them."""
