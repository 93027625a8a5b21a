name: steering
