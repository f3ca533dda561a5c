"""Every private part of Keras that this package touches. Importing it checks that they are all still there."""

from keras_memguard.keras_internals.check import check_keras

check_keras()
