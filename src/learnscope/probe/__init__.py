"""Zero-shot accuracy and learning curves on multiple-choice items."""
