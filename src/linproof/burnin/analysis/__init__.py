"""Pure rules that find the faulty hardware from what a campaign has recorded."""
