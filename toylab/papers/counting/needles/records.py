"""The needles: what they name, and how they are worded."""

from dataclasses import dataclass

import numpy as np

from toylab.papers.counting.needles.settings import Domain

# One word each, and no common word, so that a mention is easy to find in free text.
_WORDS: dict[Domain, str] = {
    "city": """Accra Adelaide Algiers Almaty Amman Ankara Antwerp Asmara Athens Auckland Baghdad Baku Bangkok Barcelona
        Beirut Belfast Belgrade Bergen Berlin Bilbao Bologna Bordeaux Bratislava Brisbane Brussels Bucharest Budapest
        Busan Cairo Calgary Canberra Caracas Cardiff Casablanca Chennai Colombo Copenhagen Dakar Denver Dhaka Doha
        Dresden Dublin Durban Edinburgh Geneva Glasgow Hamburg Hanoi Harare Havana Helsinki Istanbul Jakarta Kampala
        Karachi Kathmandu Kigali Kyoto Lagos Lahore Leipzig Lisbon Ljubljana Luanda Lusaka Madrid Manila Marseille
        Melbourne Milan Mombasa Montevideo Montreal Mumbai Munich Nairobi Naples Osaka Oslo Ottawa Palermo Paris Perth
        Porto Prague Quito Riga Rotterdam Santiago Seoul Seville Stockholm Taipei Tallinn Tbilisi Toronto Vienna
        Warsaw Zagreb""",
    "flower": """Amaryllis Anemone Aster Azalea Begonia Bluebell Buttercup Camellia Carnation Chrysanthemum Clematis
        Columbine Cornflower Crocus Cyclamen Daffodil Dahlia Daisy Dandelion Delphinium Edelweiss Foxglove Freesia
        Fuchsia Gardenia Gentian Geranium Gladiolus Hibiscus Hollyhock Honeysuckle Hyacinth Hydrangea Jasmine Larkspur
        Lavender Lilac Lobelia Lotus Lupin Magnolia Marigold Narcissus Nasturtium Oleander Orchid Pansy Peony Petunia
        Phlox Poppy Primrose Snapdragon Snowdrop Sunflower Tulip Verbena Wisteria Yarrow Zinnia""",
    "animal": """Aardvark Alpaca Antelope Armadillo Baboon Badger Beaver Bison Camel Caribou Cheetah Chimpanzee
        Chipmunk Cougar Coyote Dingo Dolphin Elephant Ferret Flamingo Gazelle Gecko Gibbon Giraffe Gorilla Hamster
        Hedgehog Heron Hyena Iguana Impala Jackal Jaguar Kangaroo Koala Lemur Leopard Lynx Manatee Meerkat Mongoose
        Narwhal Ocelot Ostrich Otter Panda Pelican Penguin Platypus Porcupine Raccoon Reindeer Salamander Squirrel
        Tapir Tortoise Toucan Walrus Wombat Zebra""",
}
NAMES = {domain: tuple(words.split()) for domain, words in _WORDS.items()}


@dataclass(frozen=True)
class Record:
    domain: Domain
    name: str
    score: int

    def __str__(self) -> str:
        return f"In the 2024 {self.domain} score audit, {self.name} received a score of {self.score}."


def draw_records(seed: int, domain: Domain, number: int) -> list[Record]:
    """A seed's first records. Its scores are the same in every domain."""
    # RandomState's stream is frozen, so every numpy release gives the same passages.
    scores = np.random.RandomState([seed, 0]).permutation(np.arange(50, 101))
    names = np.random.RandomState([seed, 1]).permutation(NAMES[domain])
    return [Record(domain, str(name), int(score)) for name, score in zip(names[:number], scores, strict=False)]
