name: restoration
