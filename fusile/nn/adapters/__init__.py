"""Fine-tuning through small matrices beside a frozen model."""
