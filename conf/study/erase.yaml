name: erase
