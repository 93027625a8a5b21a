name: heads
