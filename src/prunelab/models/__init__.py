"""Loading models, finding their parts by structure, replaying them block by block, and exporting them."""
