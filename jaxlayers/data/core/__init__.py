"""What all stages share: the `Stream` protocol, threads, host arrays, trees and checks."""
