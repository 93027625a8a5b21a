"""Training. It takes callbacks, and knows no study and no tracker."""
