# Model-labelled questions on the photographs that scikit-image, scikit-learn and matplotlib ship. None is copied here.
# Those of scikit-learn are by Flickr's danielbuechele and vultilion, under CC BY 2.0. The others' packages credit them.
# Each question has the answers that count. Those under `reading` ask for text in the image.
skimage/data/astronaut.png:
  seeing:
    What color is the person's suit?: [orange]
    Which country's flag is on the left?: [usa, united states, america, american, us]
    What is this person's job?: [astronaut]
    What is the model on the right?: [shuttle, rocket, spaceship, spacecraft]
    What color is the helmet?: [black]
    What is the round object at the bottom right?: [helmet]
skimage/data/camera.png:
  seeing:
    What is the man using?: [camera]
    What does the camera stand on?: [tripod]
    What is the man standing on?: [grass, field, lawn]
    What color is his coat?: [black, dark]
    What is in the background?: [buildings, building, city, skyline, tower]
    How many people are there?: [one, "1"]
skimage/data/chelsea.png:
  seeing:
    What animal is this?: [cat, kitten, tabby]
    What color are its eyes?: [green, yellow]
    What color is its nose?: [pink, orange, brown, red]
    What color are its whiskers?: [white]
    What pattern does its fur have?: [striped, stripes, tabby]
skimage/data/coffee.png:
  seeing:
    What drink is in the cup?: [coffee, espresso]
    What lies on the saucer beside the cup?: [spoon, teaspoon]
    What is the table made of?: [wood, wooden]
    What color is the saucer?: [red, brown, orange]
    What color is the inside of the cup?: [white]
    How many cups are there?: [one, "1"]
    What is the spoon made of?: [metal, steel, silver]
skimage/data/coins.png:
  seeing:
    What are these objects?: [coins, coin]
    How many rows are there?: [four, "4"]
    What shape are the objects?: [round, circle, circles, circular]
    What color is the background?: [black, gray, grey, dark]
skimage/data/motorcycle_left.png:
  seeing:
    What vehicle is this?: [motorcycle, motorbike, bike]
    What color is its fuel tank?: [red]
    What color is its seat?: [black]
    Where is it parked?: [garage, workshop]
    What is on the shelves?: [boxes, box]
    What is the wooden furniture on the left?: [bench, chair]
    How many wheels does the vehicle have?: [two, "2"]
  reading:
    What brand is written on the fuel tank?: [yamaha]
skimage/data/rocket.jpg:
  seeing:
    What stands in the middle?: [rocket]
    What color is the sky?: [blue]
    What color is the rocket?: [white]
    What time of day is it?: [night, evening, dusk, nighttime, twilight, dawn]
    What are the tall structures around it?: [towers, tower, masts]
skimage/data/page.png:
  reading:
    What is the title?: [segmentation]
    What are the first three words of the paragraph?: [let us first]
    What is the last word of the paragraph?: [values]
    According to the text, what are markers?: [pixels]
    Which function does the last line call?: [zeros_like]
skimage/data/text.png:
  seeing:
    Is this text typed or handwritten?: [handwritten]
skimage/data/brick.png:
  seeing:
    What is this surface made of?: [brick, bricks]
skimage/data/grass.png:
  seeing:
    What covers the ground?: [grass, leaves]
skimage/data/hubble_deep_field.jpg:
  seeing:
    What does this show?: [galaxies, stars, space, galaxy, universe]
    What color is the background?: [black]
sklearn/datasets/images/china.jpg:
  seeing:
    What kind of building is this?: [pagoda, temple, tower, palace]
    What is behind the building?: [lake, water, river]
    What plants are in front?: [trees, tree]
    In which country is this?: [china]
    On which side of the picture is the building?: [left]
    What is on the water?: [boats, boat, island]
sklearn/datasets/images/flower.jpg:
  seeing:
    What is in the middle?: [flower, dahlia]
    What color is the flower?: [orange, peach]
    What color is the background?: [green, teal]
    How many flowers can be seen?: [two, "2"]
matplotlib/mpl-data/sample_data/grace_hopper.jpg:
  seeing:
    What is on the person's head?: [hat, cap]
    What is the person wearing on the face?: [glasses, eyeglasses]
    What is on the left, behind the person?: [flag]
    What color is the shirt?: [white]
    What color is the wall on the right?: [blue]
    What kind of clothing is this?: [uniform]
