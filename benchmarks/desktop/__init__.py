"""Holds a server on a datacentre host to what a gaming PC has. Nothing here changes a setting of the card."""
