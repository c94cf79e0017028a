import unittest

from basket import total


class TotalTest(unittest.TestCase):
    def test_a_small_basket_pays_for_shipping(self):
        self.assertEqual(total([1000, 500]), 1995)

    def test_shipping_is_free_from_fifty(self):
        self.assertEqual(total([3000, 2000]), 5000)
