"""What may be in a box. A task with fewer objects takes the first of these."""

_LIST = """
pen cup map ball book coin drum egg fork hat key lamp mask nail pot ring shoe tent watch apple bag bell belt bone
boot bottle bowl brick brush cake camera candle cap card chain chair cheese clock coat comb cookie crown desk dish
doll dress fan feather flag flower glass glove guitar hammer hook jacket jar knife ladder leaf lemon letter lock
magnet medal mirror needle net onion paper pearl pencil phone piano pillow pipe plate potato radio rope rose ruler
saddle shell shirt soap sock spoon stamp stick stone sword ticket tomato towel toy tube wallet wheel wire
"""
NOUNS = tuple(_LIST.split())
