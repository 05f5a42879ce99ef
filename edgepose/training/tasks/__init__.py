"""One task for each network: how its batches are generated on the training device, and its losses."""
