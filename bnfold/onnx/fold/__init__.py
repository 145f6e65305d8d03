"""Drive a fold: prepare the model, then lift, plan and apply until nothing changes."""
